"""Writes a tuned model in a form that other runtimes load by itself."""

from pathlib import Path

from strop.console import say
from strop.data.renderer import Renderer
from strop.garbage import collector_paused
from strop.inference.export.gguf import GgufExport
from strop.inference.export.hf import TransformersExport
from strop.inference.export.publishing import check_room, publishing
from strop.options.export import ExportOptions
from strop.runs.source import locate


@collector_paused()
def run_export(options: ExportOptions) -> Path:
    """All that can be refused is refused before any weights are loaded."""
    folder, source = Path(options.output_dir), locate(options)
    kind = GgufExport if options.format == "gguf" else TransformersExport
    check_room(folder, kind.claims, source, options.overwrite_output_dir)
    export = kind(source, Renderer(source, options), options)
    with publishing(folder, kind.claims, options.overwrite_output_dir) as draft:
        report = export.write(draft)
    say(f"Exported to {folder} in {report.storage}. {report.summary()}")
    return folder.resolve()
