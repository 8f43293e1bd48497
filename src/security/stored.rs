//! How ACLs and credentials stand in the metadata log, as JSON. A field may be added only with a default.

use serde::{Deserialize, Serialize};

use super::{
    Acl, Credential, Entry, Operation, Pattern, PatternType, Permission, ResourceType, ScramHash,
};
use crate::model::mirror;

/// Its JSON is a key of the log, so the order of the fields counts too.
#[derive(Serialize, Deserialize)]
pub struct StoredAcl {
    pattern: StoredPattern,
    entry: StoredEntry,
}

#[derive(Serialize, Deserialize)]
struct StoredPattern {
    resource: ResourceType,
    kind: PatternType,
    name: String,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    principal: String,
    host: String,
    operation: Operation,
    permission: Permission,
}

#[derive(Serialize, Deserialize)]
pub struct StoredCredential {
    hash: ScramHash,
    iterations: u32,
    #[serde(with = "as_base64")]
    salt: Vec<u8>,
    #[serde(with = "as_base64")]
    stored_key: Vec<u8>,
    #[serde(with = "as_base64")]
    server_key: Vec<u8>,
}

mirror!(Acl <=> StoredAcl { pattern, entry });
mirror!(Pattern <=> StoredPattern { resource, kind, name });
mirror!(Entry <=> StoredEntry { principal, host, operation, permission });
mirror!(Credential <=> StoredCredential { hash, iterations, salt, stored_key, server_key });

mod as_base64 {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        let text = String::deserialize(from)?;
        STANDARD.decode(text).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_names_do_not_change() {
        let names = (
            (Operation::ALL, ResourceType::ALL),
            (PatternType::ALL, Permission::ALL, ScramHash::ALL),
        );
        let names = serde_json::to_string(&names).unwrap();
        assert_eq!(
            names.replace(['"', '[', ']'], ""),
            "all,read,write,create,delete,alter,describe,cluster_action,describe_configs,\
             alter_configs,idempotent_write,create_tokens,describe_tokens,two_phase_commit,\
             topic,group,cluster,transactional_id,delegation_token,user,\
             literal,prefixed,deny,allow,sha256,sha512"
        );
    }
}
