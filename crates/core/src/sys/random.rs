//! Randomness from the operating system, for secrets, codes and names.

pub fn generate_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}

/// `N` random bytes in hexadecimal.
pub fn generate_hex<const N: usize>() -> String {
    hex::encode(generate_bytes::<N>())
}
