"""One module for each rule, named as the rule is. `stage` says what each of them declares."""
