from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp


def weighted(results):
    right = sum(count * metrics["accuracy"] for count, metrics in results)
    return {"accuracy": right / sum(count for count, _ in results)}


def server_fn(context):
    config = context.run_config
    strategy = FedAvg(fraction_fit=config["fraction-fit"], evaluate_metrics_aggregation_fn=weighted)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["num-server-rounds"]))


app = ServerApp(server_fn=server_fn)
