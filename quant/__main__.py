"""usage: quant COMMAND [KEY=VALUE ...]

  run        quantize a model, save it and score it
  evaluate   score a checkpoint or a float model
  generate   continue a prompt
  chat       hold a conversation with an instruct model
  export     convert a checkpoint to another format, without loss
  doctor     say why a model prints garbage
  report     compare many runs
  bench      time the kernels and decoding

  quant run model=openai-community/gpt2 wbits=4 out=my-run
  quant generate checkpoint=my-run prompt="Once upon a time"

`quant COMMAND --help` shows a command's keys, and `quant --version` the version.
"""

import importlib
import sys

from quant.errors import did_you_mean
from quant.version import __version__

COMMANDS = ("run", "evaluate", "generate", "chat", "export", "doctor", "report", "bench")


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"quant.{name}").COMMAND.main(arguments)
    if name in ("-h", "--help", "help"):
        print(__doc__.strip())
        return 0
    if name in ("-V", "--version", "version"):
        print(f"quant {__version__}")
        return 0
    hint = did_you_mean(name, COMMANDS) or f"Choose from {', '.join(COMMANDS)}."
    print(f"error: There is no command {name}. {hint}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
