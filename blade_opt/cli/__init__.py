"""The `blade-opt` command. Each subcommand has a file of its own."""

from blade_opt.cli import bench, doctor, generate, optimize, triton
from blade_opt.cli.common import new_app, run_app

app = new_app("Make a PyTorch model fast, and see what that did.")
app.callback()(lambda: None)
app.command("optimize")(optimize.command)
app.command("bench")(bench.command)
app.command("generate")(generate.command)
app.command("triton")(triton.command)
app.command("doctor")(doctor.command)


def main() -> None:
    run_app(app)
