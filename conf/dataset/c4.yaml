defaults: [auto, _self_]
name: c4
