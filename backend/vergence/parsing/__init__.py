"""Takes a reply apart: thinking, tool calls and boxes. Also the grammars that hold a reply to those forms."""
