//! The signed verdict stream: writing, redaction, audit and exports.
