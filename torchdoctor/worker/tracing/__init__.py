"""Watch torch: one function mode and one dispatch mode, which tell small observers what happens, and where."""
