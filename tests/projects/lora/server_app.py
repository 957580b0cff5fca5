from client_app import adapters, network
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(weighted_by_key="tokens")
    initial = ArrayRecord(adapters(network(context.run_config)))
    strategy.start(grid, initial, num_rounds=context.run_config["num-server-rounds"])
