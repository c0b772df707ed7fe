import sys

from quant.gpu_check.command import main

sys.exit(main())
