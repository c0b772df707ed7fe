defaults: [auto, _self_]
name: wikitext2
