# An online shop's days, for the data of DoWhy's shop example.
`Shopping Event?`
`Ad Spend`(`Shopping Event?`)
`Page Views`(`Shopping Event?`, `Ad Spend`)
`Unit Price`(`Shopping Event?`)
`Sold Units`(`Shopping Event?`, `Page Views`, `Unit Price`)
Revenue(`Unit Price`, `Sold Units`)
`Operational Cost`(`Ad Spend`, `Sold Units`)
Profit(Revenue, `Operational Cost`)
