defaults:
  - common
  - _self_

checkpoint: ???       # a packed checkpoint, a run's folder, a GGUF file, or a float model
revision: null        # a branch, a tag or a commit, if that is on the Hub
adapter: null         # a LoRA adapter that PEFT saved: a folder or a Hub id
prompt: ???
max_new_tokens: 128
chat: false           # send the prompt as a user's message, through the model's template
temperature: 0.0      # 0 is greedy decoding
top_p: 1.0
seed: 0
lean: true            # the native decoder, for packed Llama-family models
head_bits: 8          # it rounds a float LM head to this bit-width; null leaves it
