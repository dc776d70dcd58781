"""`npucc run`. It loads torch only once it is called."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from npucc.api import load
from npucc.cli import flags
from npucc.cli.output import show
from npucc.explain.tables import table

_SHOWN_VALUES = 6


@flags.with_options("plugin")
def run_command(
    artifact: flags.ArtifactPath,
    inputs: Annotated[Path | None, Option(help="Inputs: .npz, .npy or .safetensors.")] = None,
    prompt: Annotated[
        list[str] | None, Option(help="Text to answer. Several share their images and their start.")
    ] = None,
    image: Annotated[list[Path] | None, Option(help="A picture that the prompt is about.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="Default 256, if the context allows.")
    ] = None,
    temperature: Annotated[
        list[float] | None, Option(help="Sample; give one, or one for each prompt.")
    ] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the outputs to such a file.")
    ] = None,
    *,
    given: dict[str, Any],
) -> None:
    """Run an artifact on npucc's simulator."""
    if bool(prompt) == bool(inputs) or (image and not prompt) or (prompt and output):
        raise typer.BadParameter("give --inputs FILE [-o FILE], or --prompt TEXT [--image FILE]")
    loaded = load(artifact, **given)
    sampling = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature or None,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    settings: dict[str, Any] = {name: each for name, each in sampling.items() if each is not None}
    settings["do_sample"] = bool(settings.keys() & {"temperature", "top_k", "top_p"})
    if inputs is None:
        from npucc.cli.chat import answer

        answer(loaded, prompt or [], image or [], raw, settings)
        return

    from npucc.interp.calls import from_file_arrays
    from npucc.interp.pytree import named_tensors
    from npucc.interp.tensor_files import read_tensors, write_tensors
    from npucc.interp.torch_types import type_of

    file, arrays = loaded._file, read_tensors(inputs)
    if file.generation is not None:
        outputs = {
            "sequences": loaded.generate(
                **{"input_ids" if n == "arr_0" else n: t for n, t in arrays.items()}, **settings
            )
        }
    else:
        outputs = named_tensors(
            loaded(**from_file_arrays(file.manifest.signature, file.graph.inputs, arrays))
        )
    if output is not None:
        write_tensors(output, outputs)
    rows = []
    for name, tensor in outputs.items():
        values = [f"{number:.5g}" for number in tensor.reshape(-1)[:_SHOWN_VALUES].tolist()]
        rows.append(
            (name, type_of(tensor), " ".join(values + ["..."] * (tensor.numel() > _SHOWN_VALUES)))
        )
    show(table(["output", "type", "simulated values"], rows))
