"""One split's `Changes`, written as data and as audit."""
