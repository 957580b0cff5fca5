import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateIns, Parameters
from flwr.compat.common import recorddict_compat as compat
from torch.utils.data import TensorDataset

from fedthorn.client_app.privacy import PrivacyMod, dp_sgd
from fedthorn.errors import FedthornError
from tests.client_app.test_privacy import context_of, train

NOISY = {"privacy-noise": 0.5, "privacy-max-norm": 1.0}


def arrays(**named):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in named.items()})


def answer(sent, reply, site=NOISY, kind="train", context=None, **keywords):
    context = context or context_of(site)
    message = Message(RecordDict({"arrays": sent}), 1, kind)

    def client(message, context):
        return Message(RecordDict(reply(context) if callable(reply) else reply), reply_to=message)

    return PrivacyMod(**keywords)(message, context, client).content


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_weights_are_clipped_and_noised_in_both_parts(dtype):
    start, trained = np.ones(10_000, dtype), np.full(10_000, 4 + 4j, dtype)
    sent = answer(arrays(w=start), {"arrays": arrays(w=trained)})["arrays"]["w"].numpy()
    assert sent.dtype == dtype
    assert [sent.real.std(), sent.imag.std()] == pytest.approx([0.5, 0.5], rel=0.05)
    clipped = answer(arrays(w=start), {"arrays": arrays(w=trained)}, {"privacy-max-norm": 5})
    assert clipped["arrays"]["w"].numpy() == pytest.approx(1.03 + 0.04j, abs=1e-5)


def test_the_bound_holds_over_all_records_together():
    copies = {name: arrays(w=np.full(4, 9.0)) for name in ("a", "b", "gradient")}
    sent = answer(arrays(w=np.zeros(4)), copies, {"privacy-max-norm": 2})
    assert np.linalg.norm([sent[name]["w"].numpy() for name in copies]) == pytest.approx(2)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ({"arrays": arrays(w=np.array([3, 1, 2], "i1"))}, "whole numbers or flags"),
        ({"gradient": arrays(w=np.array([True, False, True]))}, "whole numbers or flags"),
        ({"arrays": arrays(w=np.array(["a", "b", "c"]))}, "does not hold numbers"),
        ({"arrays": arrays(w=np.zeros(3, "datetime64[D]"))}, "does not hold numbers"),
        ({"arrays": ArrayRecord({"w": Array("", (3,), "trees", b"abc")})}, "does not hold numbers"),
        ({"metrics": MetricRecord({"w": [0.1, 0.2, 0.3]})}, "cannot be protected"),
        ({"config": ConfigRecord({"w": b"weights"})}, "cannot be protected"),
        ({"config": ConfigRecord({"w": str([0.1] * 100)})}, "cannot be protected"),
    ],
)
def test_what_no_noise_reaches_is_refused_unless_the_site_protects_nothing(reply, fault):
    with pytest.raises(FedthornError, match=fault):
        answer(arrays(w=np.zeros(3, "i1")), reply)
    assert answer(arrays(w=np.zeros(3)), reply, site={}).keys() == reply.keys()


def test_numbers_untouched_arrays_and_what_the_site_calls_public_pass():
    reply = {
        "arrays": arrays(ids=np.arange(5)),
        "metrics": MetricRecord({"loss": 0.5, "recall": [0.1, 0.9]}),
    }
    sent = answer(arrays(ids=np.arange(5)), reply, NOISY | {"privacy-public": "f1, recall"})
    assert dict(sent["metrics"]) == {"loss": 0.5, "recall": [0.1, 0.9]}
    assert sent["arrays"]["ids"].numpy().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(FedthornError, match="'recall' is a list"):
        answer(arrays(ids=np.arange(5)), reply, public="recall")


@pytest.mark.parametrize("kind", ["evaluate", "query.weights"])
def test_weights_are_protected_whatever_the_server_calls_its_message(kind):
    reply = {"arrays": arrays(w=np.array([3.0, 4.0]))}
    sent = answer(arrays(w=np.zeros(2)), reply, {"privacy-max-norm": 1}, kind)
    assert sent["arrays"]["w"].numpy() == pytest.approx([0.6, 0.8])


def test_the_older_api_may_ask_for_a_first_model_but_not_for_a_trained_one():
    context, reply = context_of(NOISY), {"arrays": arrays(w=np.ones(2))}
    first = answer(arrays(), reply, kind="get_parameters", context=context)
    assert first["arrays"]["w"].numpy().tolist() == [1, 1]
    answer(arrays(w=np.zeros(2)), reply, context=context)
    with pytest.raises(FedthornError, match="the server did not send"):
        answer(arrays(), reply, kind="get_parameters", context=context)


def test_an_errors_text_stays_at_the_site():
    with pytest.raises(FedthornError, match=r"^ValueError, whose text stays in the site's log$"):
        answer(arrays(), lambda _: float("a patient's name"))


@pytest.mark.parametrize("then", ["nothing", "more training", "a mean of the rows"])
def test_a_site_with_an_epsilon_sends_only_what_dp_sgd_trained(then):
    model = torch.nn.Linear(3, 2)
    rows = TensorDataset(torch.arange(60.0).view(20, 3) / 60, torch.arange(20) % 2)

    def client(context):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with dp_sgd(model, optimizer, rows, context, batch_size=10, local_steps=1, rounds=1) as dp:
            train(model, dp.optimizer, dp.batches)
        train(model, optimizer, [rows.tensors] * (then == "more training"))
        extra = {"mean": rows.tensors[0].mean(0)} if then == "a mean of the rows" else {}
        return {"arrays": ArrayRecord(model.state_dict() | extra)}

    start, site = ArrayRecord(model.state_dict()), {"privacy-epsilon": 8}
    if then == "nothing":
        assert (answer(start, client, site)["arrays"]["bias"].numpy() == model.bias.tolist()).all()
    else:
        with pytest.raises(FedthornError, match="not as dp_sgd left it"):
            answer(start, client, site)


@pytest.mark.parametrize("sent", ["last", "mean", "change", "plain", "half plain"])
def test_a_site_with_an_epsilon_sends_only_gradients_that_dp_sgd_made(sent):
    model = torch.nn.Linear(3, 2)
    rows = TensorDataset(torch.arange(60.0).view(20, 3) / 60, torch.arange(20) % 2)
    first, made = model.weight.detach().clone(), {}

    def client(context):
        optimizer, noisy = torch.optim.Adam(model.parameters()), []
        with dp_sgd(model, optimizer, rows, context, batch_size=10, local_steps=3, rounds=1) as dp:
            for batch in dp.batches:
                train(model, dp.optimizer, [batch])
                noisy.append(model.weight.grad.clone())
        loss = torch.nn.functional.cross_entropy(model(rows.tensors[0]), rows.tensors[1])
        (plain,) = torch.autograd.grad(loss, model.weight)
        made.update(last=noisy[-1], mean=sum(noisy) / 3, plain=plain)
        made.update({"change": (first - model.weight) / 0.001, "half plain": plain + noisy[-1]})
        return {"gradient": arrays(weight=made[sent].detach())}

    start, site = ArrayRecord(model.state_dict()), {"privacy-epsilon": 8}
    if "plain" in sent:
        with pytest.raises(FedthornError, match="not as dp_sgd left it"):
            answer(start, client, site)
    else:
        found = answer(start, client, site)["gradient"]["weight"].numpy()
        assert found.tolist() == made[sent].tolist()


def test_a_site_with_an_epsilon_withholds_the_metrics_that_it_has_not_made_public(caplog):
    metrics = {"num-examples": 20, "loss": 0.25, "correct": 17, "seconds": 1.5}
    reply = {"metrics": MetricRecord(metrics), "about": ConfigRecord({"site": "Cork", "ill": True})}
    site = {"privacy-epsilon": 8, "privacy-public": "seconds"}
    sent = answer(arrays(w=np.zeros(2)), reply, site, "evaluate", public="loss")
    expected = {"num-examples": 20, "loss": np.nan, "seconds": 1.5}
    assert dict(sent["metrics"]) == pytest.approx(expected, nan_ok=True)
    assert dict(sent["about"]) == {"site": "Cork"}
    assert "withheld: correct, ill, loss." in caplog.text


def test_the_older_api_still_reads_a_reply_whose_metrics_were_withheld():
    class Site(NumPyClient):
        def evaluate(self, parameters, config):
            return 0.25, 20, {"accuracy": 0.85}

    app = ClientApp(lambda context: Site().to_client(), mods=[PrivacyMod(epsilon=8)])
    asked = compat.evaluateins_to_recorddict(EvaluateIns(Parameters([], ""), {}), True)
    reply = app(Message(asked, 1, "evaluate"), context_of())
    result = compat.recorddict_to_evaluateres(reply.content)
    assert (result.status.code, result.num_examples) == (Code.OK, 20)
    assert np.isnan([result.loss, result.metrics["accuracy"]]).all()
