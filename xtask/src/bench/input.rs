//! Seeded random inputs.

pub fn generate_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes
}

/// Returns exactly `size` lower-case letters and spaces.
pub fn generate_words(size: usize, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..size).map(|_| if random.u8(..6) == 0 { ' ' } else { random.lowercase() }).collect()
}

/// Returns about `size` bytes of random words in paragraphs, lists and code blocks, with inline styles.
pub fn generate_markdown(size: usize, seed: u64) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(seed), String::new());
    while text.len() < size {
        let word: String = (0..random.usize(2..10)).map(|_| random.lowercase()).collect();
        text += &match random.u8(..60) {
            0 => format!("{word}.\n\n"),
            1 => format!("\n- {word} "),
            2 => format!("**{word}** "),
            3 => format!("`{word}` "),
            4 => format!("{word}é🙂 "),
            5 if random.u8(..4) == 0 => format!("\n\n```sh\n{word} --all\n```\n\n"),
            _ => word + " ",
        };
    }
    text
}
