//! Results in the shape and size that a model can take in.

use sandfork_api::{CodeOutput, ExecOutput};

/// Of each text in an answer: about 4,000 tokens.
pub const MAX_TEXT_BYTES: usize = 16 << 10;
/// In base64, this is what models commonly accept.
pub const MAX_IMAGE_BYTES: usize = 3 << 20;
const MAX_IMAGES: usize = 8;

pub enum Piece {
    Text(String),
    Image { base64: String, media_type: &'static str },
}

#[derive(Default)]
pub struct Answer {
    pub pieces: Vec<Piece>,
    pub failed: bool,
}

impl Answer {
    pub fn text(text: impl Into<String>) -> Self {
        Self { pieces: vec![Piece::Text(text.into())], failed: false }
    }

    pub fn failed_if(self, failed: bool) -> Self {
        Self { failed, ..self }
    }
}

/// Keeps the start and the end, where commands say what they do and how it went.
pub fn shorten(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    let head = text.floor_char_boundary(MAX_TEXT_BYTES / 2);
    let tail = text.ceil_char_boundary(text.len() - MAX_TEXT_BYTES / 2);
    format!("{}\n[... {} bytes are left out here ...]\n{}", &text[..head], tail - head, &text[tail..])
}

/// Labelled texts, without the empty ones.
fn sections<'a>(sections: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let filled = sections.into_iter().filter(|(_, text)| !text.is_empty());
    filled.map(|(label, text)| format!("{label}{}\n", shorten(text).trim_suffix('\n'))).collect()
}

fn cut_notice(truncated: bool) -> &'static str {
    if truncated { "[the output was too long, and its real end is lost]" } else { "" }
}

pub fn command(ExecOutput { stdout, stderr, truncated, exit }: ExecOutput) -> Answer {
    let ending = match exit.signal {
        _ if exit.timed_out => "[timed out, and was killed]".into(),
        _ if exit.oom_killed => "[killed for lack of memory]".into(),
        Some(signal) => format!("[killed by signal {signal}]"),
        None => format!("[exit code {}]", exit.exit_code),
    };
    let text = sections([("", &*stdout), ("[stderr]\n", &stderr), ("", cut_notice(truncated))]) + &ending;
    Answer::text(text).failed_if(exit.exit_code != 0 || exit.timed_out)
}

pub fn cell(CodeOutput { stdout, stderr, results, exception, truncated, end }: CodeOutput) -> Answer {
    let (mut shown, mut images) = (Vec::new(), Vec::new());
    for mut result in results {
        let image =
            ["image/png", "image/jpeg"].into_iter().find_map(|kind| Some((kind, result.data.remove(kind)?)));
        match image {
            Some((media_type, base64))
                if images.len() < MAX_IMAGES && base64.len() / 4 * 3 <= MAX_IMAGE_BYTES =>
            {
                images.push(Piece::Image { base64, media_type });
            }
            Some(_) => shown.push("[an image is left out: there are too many, or it is too large]".into()),
            None => shown.extend(result.data.remove("text/plain")),
        }
    }
    let text = sections([
        ("", &*stdout),
        ("[stderr]\n", &stderr),
        ("", &shown.join("\n")),
        ("", exception.as_ref().map_or("", |exception| &exception.traceback)),
        ("", cut_notice(truncated)),
        ("", if end.timed_out { "[timed out, and was interrupted]" } else { "" }),
    ]);
    let text = if text.is_empty() { images.is_empty().then(|| "[no output]".into()) } else { Some(text) };
    let pieces = text.map(Piece::Text).into_iter().chain(images).collect();
    Answer { pieces, failed: exception.is_some() || end.timed_out }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_long_text_keeps_both_ends_and_counts_the_rest(unit in "[aé€😀]{1,5}", times in 0..20_000usize) {
            let text = unit.repeat(times);
            let short = shorten(&text);
            let Some((head, rest)) = short.split_once("\n[... ") else {
                prop_assert!(short == text && text.len() <= MAX_TEXT_BYTES);
                return Ok(());
            };
            let (missing, tail) = rest.split_once(" bytes are left out here ...]\n").unwrap();
            prop_assert!(text.starts_with(head) && text.ends_with(tail) && head.len() + tail.len() <= MAX_TEXT_BYTES);
            prop_assert_eq!(head.len() + missing.parse::<usize>().unwrap() + tail.len(), text.len());
        }
    }
}
