"""The Lark grammars, installed as `scmlang.grammar`."""
