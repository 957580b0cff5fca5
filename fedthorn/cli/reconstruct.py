"""`fedthorn reconstruct`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import progress, show
from fedthorn.errors import FedthornError
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.reconstruction import ReconstructSettings


@flags_of(ReconstructSettings)
def reconstruct(
    captures: Annotated[Path, typer.Argument(help="A folder that Curious or --record wrote.")],
    schema: Annotated[Path | None, typer.Option(help="The file from TableEncoder.save.")] = None,
    **flags: Any,
) -> None:
    """Recover clients' rows from recorded updates.

    A recording from `fedthorn run` brings its own schema and settings, which flags override.
    """
    from fedthorn.experiments.reconstruction.recordings import reconstruct_recording

    with progress("reconstructing", None) as advance:

        def on_update(done: int, total: int) -> None:
            advance(done, f"update {done + 1} of {total}")

        folder = reconstruct_recording(captures, schema, on_update, **flags)
    if folder.summary["status"] == "inconclusive":
        reason = folder.rows("updates")[0]["inconclusive"]
        raise FedthornError(
            f"inconclusive, which says nothing about privacy: no update could be attacked. "
            f"The first: {reason} (see {folder.report})"
        )
    show(_result(folder))


def _result(folder: OutputFolder) -> dict[str, object]:
    summary = folder.summary
    more = " (raise --limit for more)" if summary["matching_updates"] > summary["updates"] else ""
    lines: dict[str, object] = {
        "Updates attacked": f"{summary['updates']} of {summary['matching_updates']}{more}",
        "Rows proved": f"{summary['certified_rows']} of {summary['rows']}",
    }
    if fitting := summary["fitting_rows"]:
        lines["Rows that fit"] = f"{fitting} more reproduce their update, without proof"
    if guessed := summary["rows"] - summary["certified_rows"] - fitting:
        lines["Rows guessed"] = f"{guessed}, which may still be right"
        if summary["assumed"]:
            lines["Left at defaults"] = ", ".join(f"--{name}" for name in summary["assumed"])
    if summary["inconclusive"]:
        lines["Inconclusive updates"] = summary["inconclusive"]
    if summary["recording_stopped"]:
        lines["Recording stopped"] = summary["recording_stopped"]
    return {**lines, "Rows": folder.table("rows"), "Report": folder.report}
