defaults:
  - common
  - _self_

runs: ???             # a folder, which is searched for runs
out: null             # for the report's files; null is that folder
baseline: null        # words from one setting's label; null is the least perplexity
