"""usage: quant COMMAND [KEY=VALUE ...]

  run        quantize a model, save it and score it
  evaluate   score a checkpoint or a float model
  generate   continue a prompt
  export     convert a checkpoint to another target, without loss
  doctor     say why a model prints garbage
  report     compare many runs
  bench      time the kernels and decoding

`quant COMMAND --help` shows a command's keys.
"""

import importlib
import sys

COMMANDS = ("run", "evaluate", "generate", "export", "doctor", "report", "bench")


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"quant.{name}").COMMAND.main(arguments)
    wants_help = name in ("-h", "--help")
    print(__doc__.strip(), file=sys.stdout if wants_help else sys.stderr)
    return 0 if wants_help else 1


if __name__ == "__main__":
    sys.exit(main())
