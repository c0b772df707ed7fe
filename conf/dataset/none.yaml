defaults: [auto, _self_]
name: none
