defaults: [auto, _self_]
name: file
