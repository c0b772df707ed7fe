defaults: [auto, _self_]
name: self
