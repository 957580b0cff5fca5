"""The built-in datasets and models."""

from fedthorn.catalog.models import TORCHVISION, ModelRegistry
from fedthorn.catalog.registry import Registry

REGRESSION = "fedthorn.tasks.datasets.regression"

TASKS = Registry(
    "task",
    {
        "digits": "fedthorn.tasks.datasets.digits:digits",
        "fashion-mnist": "fedthorn.tasks.datasets.fashion_mnist:fashion_mnist",
        "fashion-pairs": "fedthorn.tasks.datasets.fashion_pairs:fashion_pairs",
        "cifar10": "fedthorn.tasks.datasets.cifar:cifar10",
        "cifar100": "fedthorn.tasks.datasets.cifar:cifar100",
        "shakespeare": "fedthorn.tasks.datasets.shakespeare:shakespeare",
        "harbox": "fedthorn.tasks.datasets.harbox:harbox",
        "hapt": "fedthorn.tasks.datasets.hapt:hapt",
        "adult": "fedthorn.federation.tabular:table(name=adult)",
        "german": "fedthorn.federation.tabular:table(name=german)",
        "lawschool": "fedthorn.federation.tabular:table(name=lawschool)",
        "lsac": "fedthorn.federation.tabular:table(name=lsac)",
        "diabetes": f"{REGRESSION}:diabetes",
        "adult-age": f"{REGRESSION}:table_column(name=adult, target=age)",
        "lsac-gpa": f"{REGRESSION}:table_column(name=lsac, target=zgpa)",
    },
)

MODELS = ModelRegistry(
    "model",
    {
        "mlp": "fedthorn.tasks.models:mlp",
        "linear": "fedthorn.tasks.models:linear",
        "embeddings": "fedthorn.tasks.embedding_model:EntityEmbeddings",
        "cnn": "fedthorn.tasks.models:cnn",
        "cnn-bn": "fedthorn.tasks.models:cnn(batch-norm=true)",
        "lora": "fedthorn.tasks.partial_models:lora",
        "heads": "fedthorn.tasks.partial_models:TaskHeads",
        "alexnet": "fedthorn.tasks.models:alexnet",
        "vgg11": "fedthorn.tasks.models:vgg11",
        "resnet18": "fedthorn.tasks.models:resnet18",
        "lstm": "fedthorn.tasks.models:CharacterLSTM",
        "dnn": "fedthorn.tasks.models:dnn",
        "torchvision": f"{TORCHVISION}:classifier",
    },
)
