defaults:
  - common
  - _self_

shapes: [[4096, 4096], [11008, 4096], [4096, 11008]]   # outputs and inputs; [] times no kernel
batches: [1, 4, 32]
wbits: [2, 3, 4]
tables: []            # of nf4, iq4, mxfp4, nvfp4 and fp8: each is timed against the uniform grid
threads: null         # null is torch's own choice

checkpoint: null      # also time decoding with this packed model
reference: null       # and with this float one
tokens: 128           # in the prompt, and again in what is generated

out: outputs/bench    # gets bench.json and bench.png
