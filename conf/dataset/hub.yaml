defaults: [auto, _self_]
name: hub
