defaults: [default, _self_]
datasets: [wikitext2, c4]
windows: all
