defaults: [auto, _self_]
name: ptb
