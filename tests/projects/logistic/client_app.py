import warnings

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fedthorn.client_app.data_hook import poisonable

X, Y = load_digits(return_X_y=True)
app = ClientApp()


@app.train()
def train(message, context):
    model, x, y = _load(message, context, slice(-30))
    with warnings.catch_warnings(action="ignore"):  # a few iterations do not converge
        model.fit(*poisonable(x, y))
    metrics = MetricRecord({"num-examples": len(y)})
    arrays = ArrayRecord([model.coef_, model.intercept_])
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, x, y = _load(message, context, slice(-30, None))
    metrics = {
        "test_logloss": float(log_loss(y, model.predict_proba(x), labels=model.classes_)),
        "accuracy": float(np.mean(model.predict(x) == y)),
        "num-examples": len(y),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


def _load(message, context, part):
    model = LogisticRegression(max_iter=context.run_config["max-iter"], warm_start=True)
    model.classes_ = np.arange(10)
    model.coef_, model.intercept_ = message.content["arrays"].to_numpy_ndarrays()
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return model, X[own][part] / 16, Y[own][part]
