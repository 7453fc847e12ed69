"""`paged-quant workflow`: swap the loaders of workflow files, into new files."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..workflows import DIRECTIONS, NoWorkflow, WorkflowError, swap_loaders

_MEDIA = (".png", ".webp", ".jpg", ".jpeg", ".avif", ".mp4", ".webm", ".flac", ".mp3")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", type=Path, nargs="+", metavar="FILE", help="a workflow in UI or API form, or a folder"
    )
    parser.add_argument(
        "--to", choices=DIRECTIONS, required=True, help="whose loaders the new files have: ours, or ComfyUI's"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="where NAME-paged or NAME-stock goes (default: by NAME)"
    )


def run(args: argparse.Namespace) -> int:
    failed = False
    for path in args.paths:
        files = _files(path, args.to, args.output)
        if not files:
            print(
                f"paged-quant: {path}: it holds no .json file. Name a folder of workflows.", file=sys.stderr
            )
            failed = True
        for source, target in files:
            try:
                print(_swap_file(source, target, args.to))
            except WorkflowError as error:
                # A folder of workflows also holds settings and indexes.
                if isinstance(error, NoWorkflow) and source != path:
                    print(f"{source}: skipped, as it holds no workflow.")
                else:
                    print(f"paged-quant: {source}: {error}", file=sys.stderr)
                    failed = True
    return int(failed)


def _files(path: Path, to: str, output: Path | None) -> list[tuple[Path, Path]]:
    """Each workflow under `path`, and its new file. A folder's go to a new folder of the same shape."""
    if not path.is_dir():
        return [(path, (output or path.parent) / f"{path.stem}-{to}.json")]
    whole = path.resolve()
    folder = (output or whole.parent) / f"{whole.name}-{to}"
    found = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".json" and file.is_file())
    return [(file, folder / file.relative_to(path)) for file in found]


def _swap_file(source: Path, target: Path, to: str) -> str:
    swapped = swap_loaders(read_workflow(source), to)
    if swapped.count:
        _write(target, swapped.workflow)
        outcome = f"{swapped.count} {'loader' if swapped.count == 1 else 'loaders'} swapped, in {target}"
    elif swapped.notes:
        outcome = "no loader could be swapped, so nothing was written."
    else:
        kind = (
            "stock loader of a diffusion model, a text encoder or a VAE"
            if to == "paged"
            else "PagedQuant node"
        )
        outcome = f"it has no {kind}, so nothing was written."
    return "\n  ".join([f"{source}: {outcome}", *swapped.notes])


def read_workflow(path: Path) -> Any:
    if path.suffix.lower() in _MEDIA:
        raise WorkflowError("this is a picture or a recording. Open it in ComfyUI and export its workflow.")
    try:
        content = path.read_bytes()
        if not content.strip():
            raise WorkflowError("the file is empty. Export the workflow again.")
        return json.loads(content)
    except OSError as error:
        raise WorkflowError(f"it cannot be read ({error.strerror}). Check its path.") from error
    except UnicodeDecodeError as error:
        raise WorkflowError(f"it is not Unicode text (byte {error.start}). Save it as UTF-8.") from error
    except RecursionError as error:
        raise WorkflowError("its JSON is nested too deeply. Export the workflow again.") from error
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][max(0, error.colno - 20) : error.colno + 20].strip()
        place = f"at line {error.lineno}, {line!a}" if error.doc[error.pos :].strip() else "but the file ends"
        raise WorkflowError(
            f"it is not valid JSON ({error.msg.removesuffix(' at')}, {place}). Mend it, or export it again."
        ) from error


def _write(path: Path, workflow: Any) -> None:
    # A browser writes half of a cut emoji as an escape, and this writes the same escape.
    content = (json.dumps(workflow, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stream = path.open("xb")
        try:
            with stream:
                stream.write(content)
        except BaseException:
            path.unlink()
            raise
    except FileExistsError as error:
        fix = "Move it away, or choose another folder with --output."
        raise WorkflowError(f"{error.filename} exists, and is never overwritten. {fix}") from None
    except OSError as error:
        fix = "Choose another folder with --output."
        raise WorkflowError(f"{path} cannot be written ({error.strerror}). {fix}") from error
