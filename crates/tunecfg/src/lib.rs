//! Names, formats, lookup and safe merging of tuned kernel config files.
