//! `varek node`.
