defaults:
  - generate
  - _self_

prompt: ""            # a first message; the others are read from standard input
system: ""            # a system message
context: 16384        # tokens in the whole conversation, unless the model's context is shorter
max_new_tokens: 2048  # in each reply
temperature: 0.7      # greedy decoding, at 0, often repeats itself in a long reply
top_p: 0.9
chat: true
