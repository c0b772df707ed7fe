datasets: [auto]      # names or files; auto is WikiText-2, or Python's own manual if that fails
windows: auto         # a count or `all`; auto is 32k tokens
seqlen: auto          # 2,048, or the model's context if that is less
column: null          # for files, as under `dataset`
encoding: null
prompts:
  - The capital of France is
  - "Here is how to make a cup of tea:"
  - Once upon a time, there was
chat: false           # true puts each prompt through the chat template
max_new_tokens: 40
tasks: []             # of lm-evaluation-harness, by name or YAML file
task_limit: null      # examples of each
