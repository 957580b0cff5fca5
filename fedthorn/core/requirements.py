"""What some commands need of the environment, beyond what installing fedthorn ensures."""

from importlib import metadata, util

from fedthorn.errors import require

TESTED_FLOWER = "1.42"


def require_tested_flower(command: str) -> None:
    """For commands that use Flower's private names, which any release may change."""
    installed = metadata.version("flwr")
    require(
        installed.startswith(f"{TESTED_FLOWER}."),
        f"{command} uses private parts of Flower {TESTED_FLOWER}, and {installed} is installed: "
        f"upgrade fedthorn, or pip install 'flwr=={TESTED_FLOWER}.*'",
    )


def require_ray(command: str) -> None:
    require(
        util.find_spec("ray"),
        f"{command} needs Ray, which is not installed: pip install 'flwr[simulation]'",
    )
