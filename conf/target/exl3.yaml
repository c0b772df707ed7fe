defaults: [trellis, _self_]
name: exl3
