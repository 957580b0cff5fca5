from client_app import network
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg()
    initial = ArrayRecord(network().state_dict())
    strategy.start(grid, initial, num_rounds=context.run_config["num-server-rounds"])
