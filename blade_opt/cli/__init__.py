"""The `blade-opt` command. Each subcommand has a file of its own."""

from blade_opt.cli import bench, generate
from blade_opt.cli.common import new_app, run_app

app = new_app("Make a PyTorch model fast, and see what that did.")
app.callback()(lambda: None)
app.command("bench")(bench.command)
app.command("generate")(generate.command)


def main() -> None:
    run_app(app)
