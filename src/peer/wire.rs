//! The messages of a handshake, as postcard. Nothing here may change, since two nodes exchange them
//! whatever their versions.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::hello::{Answer, Hello, Origin, Purpose, Standing};
use crate::model::{Endpoint, NodeId, mirror};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WireEndpoint {
    host: String,
    port: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct WireHello {
    from: NodeId,
    shard: u16,
    address: WireEndpoint,
    standing: WireStanding,
    to: NodeId,
    lane: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum WireAnswer {
    Welcome(WireStanding),
    NotYet,
    Refused(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum WireStanding {
    Blank,
    Joining(String),
    Single(String),
    Member(WireOrigin),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct WireOrigin {
    cluster_id: String,
    founder: NodeId,
    founder_disk: Uuid,
}

mirror!(Endpoint <=> WireEndpoint { host, port });
mirror!(Hello <=> WireHello { from, shard, address, standing, to, lane });
mirror!(Origin <=> WireOrigin { cluster_id, founder, founder_disk });
mirror!(enum Answer <=> WireAnswer { Welcome(standing), NotYet, Refused(cause) });
mirror!(enum Standing <=> WireStanding { Blank, Joining(id), Single(id), Member(origin) });

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::golden::{UUID, assert_golden};

    #[test]
    fn a_handshake_keeps_its_bytes() {
        let member = Standing::Member(Origin {
            cluster_id: "c".into(),
            founder: NodeId(1),
            founder_disk: UUID,
        });
        for (standing, standing_hex, lane, lane_hex) in [
            (Standing::Blank, "00", Purpose::Probe, "00"),
            (
                Standing::Joining("c".into()),
                "010163",
                Purpose::Control,
                "01",
            ),
            (Standing::Single("c".into()), "020163", Purpose::Bulk, "02"),
            (member, "03 0163 02 UUID", Purpose::Calls, "03"),
        ] {
            let welcome = WireAnswer::from(Answer::Welcome(standing.clone()));
            assert_golden(&welcome, &format!("00 {standing_hex}"));
            let hello = WireHello::from(Hello {
                from: NodeId(2),
                shard: 5,
                address: Endpoint {
                    host: "a".into(),
                    port: 300,
                },
                standing,
                to: NodeId(3),
                lane,
            });
            let hex = format!("04 05 0161ac02 {standing_hex} 06 {lane_hex}");
            assert_golden(&hello, &hex);
        }
        assert_golden(&WireAnswer::from(Answer::NotYet), "01");
        assert_golden(&WireAnswer::from(Answer::Refused("no".into())), "02 026e6f");
    }
}
