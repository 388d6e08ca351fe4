"""`collect`."""

import json
from typing import Annotated

import typer

from foretrain.io import terminal
from launch.commands.options import option
from launch.commands.run_tables import Json, NamePattern, PerStep, numbers

app = typer.Typer()


@app.command()
def collect(
    folder: Annotated[str, typer.Argument(help="It holds a folder for each run.")],
    out: Annotated[str | None, option("Write the table here.", "FILE.csv")] = None,
    params_column: Annotated[str | None, option("The key of the model's size.", "KEY")] = None,
    tokens_column: Annotated[str | None, option("The key of its tokens.", "KEY")] = None,
    flops_column: Annotated[str | None, option("The key of its compute.", "KEY")] = None,
    loss_column: Annotated[str | None, option("Which loss, if runs log several.", "KEY")] = None,
    name_pattern: NamePattern = None,
    tokens_per_step: PerStep = None,
    as_json: Json = False,
) -> None:
    """Make a table of the finished runs in a folder, from what their trainer left."""
    keys = {k: v for k, v in locals().items() if k.endswith("_column")}
    from fitting.tables import collecting
    from foretrain.io import outputs
    from foretrain.io.errors import listing

    if out:
        outputs.check_output(out, outputs.TABLES)
    table = collecting.collect(
        folder, **keys, name_pattern=name_pattern, **numbers(tokens_per_step=tokens_per_step)
    )
    if out:
        outputs.write_table(out, table.frame)
    if as_json:
        left_out = [{"run": run, "reason": reason} for run, reason in table.left_out]
        rows = json.loads(table.frame.to_json(orient="records", double_precision=15))
        terminal.print_json({"runs": rows, "notes": table.notes, "left_out": left_out})
    else:
        terminal.print_text(
            f"Found {len(table):,} finished runs" + f", and wrote {out}" * bool(out) + "."
        )
        shown = table.frame.iloc[: 0 if out else None, :8]
        if len(shown):
            terminal.print_table(
                list(shown),
                ([f"{x:.5g}" if isinstance(x, float) else x for x in row] for row in shown.values),
            )
    for note in table.notes:
        terminal.say(note)
    if table.left_out:
        terminal.warn(f"Left out {listing((f'{run} ({why})' for run, why in table.left_out), 8)}.")
