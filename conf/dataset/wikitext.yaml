defaults: [wikitext2]
