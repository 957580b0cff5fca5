import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(fraction_train=1.0, fraction_evaluate=1.0)
    initial = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    strategy.start(grid, initial, num_rounds=context.run_config["num-server-rounds"])
