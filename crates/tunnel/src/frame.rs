//! One binary message: an op, the length of a connection's id, that id, and a payload.

use bytes::Bytes;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op<'a> {
    Open,
    Data(&'a [u8]),
    Close,
    /// No more data follows in this direction.
    End,
    /// This many bytes were delivered, so as many more may be sent.
    Credit(u32),
}

/// `id` is one of ours or was decoded, so it is short enough.
pub fn encode(id: &[u8], op: Op<'_>) -> Bytes {
    let (code, payload): (u8, &[u8]) = match op {
        Op::Open => (0, &[]),
        Op::Data(data) => (1, data),
        Op::Close => (2, &[]),
        Op::End => (3, &[]),
        Op::Credit(bytes) => (4, &bytes.to_be_bytes()),
    };
    let length = u8::try_from(id.len()).expect("an id has at most 255 bytes");
    [&[code, length], id, payload].concat().into()
}

/// `None` for a short frame or an unknown op.
pub fn decode(message: &[u8]) -> Option<(&[u8], Op<'_>)> {
    let (&[code, length], rest) = message.split_first_chunk()?;
    let (id, payload) = rest.split_at_checked(length.into())?;
    let op = match code {
        0 => Op::Open,
        1 => Op::Data(payload),
        2 => Op::Close,
        3 => Op::End,
        4 => Op::Credit(u32::from_be_bytes(payload.try_into().ok()?)),
        _ => return None,
    };
    Some((id, op))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn data_is_laid_out_as_sandkiln_does() {
        assert_eq!(encode(b"c1", Op::Data(b"hi")), &b"\x01\x02c1hi"[..]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn frames_round_trip_and_short_ones_are_refused(
            id in vec(any::<u8>(), 0..=255), data in vec(any::<u8>(), 0..100), credit: u32,
        ) {
            for op in [Op::Open, Op::Data(&data), Op::Close, Op::End, Op::Credit(credit)] {
                let message = encode(&id, op);
                prop_assert_eq!(decode(&message), Some((&id[..], op)));
                prop_assert!((0..2 + id.len()).all(|cut| decode(&message[..cut]).is_none()));
            }
        }
    }
}
