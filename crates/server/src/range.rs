//! The `Range` request header.

use axum::http::{HeaderMap, header};
use sandfork_api::{Code, Result};
use sandfork_core::ByteRange;

pub fn requested(headers: &HeaderMap) -> Result<Option<ByteRange>> {
    // Files are served without validators, so an If-Range never matches and asks for the whole file.
    let Some(range) = headers.get(header::RANGE).filter(|_| !headers.contains_key(header::IF_RANGE)) else {
        return Ok(None);
    };
    range.to_str().ok().and_then(parse).map(Some).ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "Range {range:?} is not one of bytes=FIRST-LAST, bytes=FIRST- and bytes=-LENGTH"
        ))
    })
}

fn parse(range: &str) -> Option<ByteRange> {
    match range.strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => Some(ByteRange::Suffix(length.parse().ok()?)),
        (start, "") => Some(ByteRange::From { start: start.parse().ok()?, last: None }),
        (start, last) => {
            let (start, last) = (start.parse().ok()?, last.parse().ok()?);
            (start <= last).then_some(ByteRange::From { start, last: Some(last) })
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn takes_one_ascending_range(a: u64, b: u64) {
            match parse(&format!("bytes={a}-{b}")) {
                Some(ByteRange::From { start, last }) => prop_assert!(a <= b && (start, last) == (a, Some(b))),
                other => prop_assert!(a > b && other.is_none()),
            }
            let (suffix, several) = (parse(&format!("bytes=-{a}")), parse(&format!("bytes=0-{a},{b}-")));
            prop_assert!(matches!(suffix, Some(ByteRange::Suffix(length)) if length == a));
            prop_assert!(several.is_none());
        }
    }
}
