import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from convnet import task

app = ServerApp()


@app.main()
def main(grid, context):
    torch.manual_seed(0)
    strategy = FedAvg(min_train_nodes=10, min_available_nodes=10)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(task.network().state_dict()),
        train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
        num_rounds=context.run_config["num-server-rounds"],
        evaluate_fn=evaluate,
    )
    torch.save(result.arrays.to_torch_state_dict(), "final_model.pt")


def evaluate(server_round, arrays):
    model = task.network()
    model.load_state_dict(arrays.to_torch_state_dict())
    loss, accuracy = task.evaluate(model, task.server_data())
    print(f"round {server_round}: accuracy {accuracy:.6f}, loss {loss:.6f}")
    return MetricRecord({"accuracy": accuracy, "loss": loss})
