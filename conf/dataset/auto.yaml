# The file at `path` if one is given; else C4; else text sampled from the model.
name: auto
path: null            # a file or a saved dataset, or for `hub` a dataset's id
column: null          # the field that holds the text or the chat; null looks for the usual names
encoding: null        # of a text file; null detects Unicode, and guesses others with a note
subset: null          # for `hub`: the dataset's configuration
split: train
revision: null        # a branch, a tag or a commit of a dataset on the Hub
sampling: pack        # `pack` joins short documents; `paper` draws as the GPTQ paper did
