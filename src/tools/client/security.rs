//! Users, ACLs and quotas.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, CreateAclsRequest,
    DeleteAclsRequest, DescribeAclsRequest, DescribeClientQuotasRequest,
    DescribeUserScramCredentialsRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::cluster::text;
use super::{Client, Mechanism, Result, check};

/// Twice the least that brokers take.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(8192).unwrap();
const SCRAM: [(Mechanism, i8); 2] = [(Mechanism::ScramSha256, 1), (Mechanism::ScramSha512, 2)];
/// In a filter, the code of every type, pattern, operation or permission.
const ANY: i8 = 1;

/// With the protocol's codes, since another broker may have more of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    pub principal: String,
    pub resource_type: i8,
    pub resource_name: String,
    pub pattern: i8,
    pub operation: i8,
    pub permission: i8,
    pub host: String,
}

/// From `user`, `client-id` or `ip` to a name, or to `None` for the default.
pub type QuotaEntity = BTreeMap<String, Option<String>>;

impl Client {
    /// The mechanisms that each user has a credential for.
    pub fn users(&mut self) -> Result<BTreeMap<String, Vec<Mechanism>>> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        let answer = self.ask_any(&request, "cannot list the users", |it| {
            vec![(it.error_code, &it.error_message)]
        })?;
        let users = answer.results.iter().map(|user| {
            let has = |code| user.credential_infos.iter().any(|it| it.mechanism == code);
            let mechanisms = SCRAM.iter().filter(|it| has(it.1)).map(|it| it.0);
            (user.user.to_string(), mechanisms.collect())
        });
        Ok(users.collect())
    }

    /// Gives the user a credential for each of SCRAM's mechanisms. The password stays here.
    pub fn set_password(&mut self, user: &str, password: &str) -> Result<()> {
        // Kafka takes one change of a user in a request.
        for (mechanism, code) in SCRAM {
            let salt = uuid::Uuid::new_v4().simple().to_string();
            let upsertion = ScramCredentialUpsertion::default()
                .with_name(text(user))
                .with_mechanism(code)
                .with_iterations(ITERATIONS.get() as i32)
                .with_salted_password(
                    mechanism
                        .stretch(password, salt.as_bytes(), ITERATIONS)
                        .into(),
                )
                .with_salt(salt.into());
            self.alter_user(
                AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]),
            )?;
        }
        Ok(())
    }

    pub fn delete_user(&mut self, user: &str, mechanisms: &[Mechanism]) -> Result<()> {
        for (_, code) in SCRAM.iter().filter(|it| mechanisms.contains(&it.0)) {
            let deletion = ScramCredentialDeletion::default()
                .with_name(text(user))
                .with_mechanism(*code);
            self.alter_user(
                AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]),
            )?;
        }
        Ok(())
    }

    fn alter_user(&mut self, request: AlterUserScramCredentialsRequest) -> Result<()> {
        let answer = self.ask_any(&request, "cannot change the user", |answer| {
            answer
                .results
                .iter()
                .map(|it| (it.error_code, &it.error_message))
                .collect()
        });
        answer.map(drop)
    }

    /// All of them, in order.
    pub fn acls(&mut self) -> Result<Vec<Acl>> {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(ANY)
            .with_resource_name_filter(None)
            .with_pattern_type_filter(ANY)
            .with_principal_filter(None)
            .with_host_filter(None)
            .with_operation(ANY)
            .with_permission_type(ANY);
        let answer = self.ask_any(&request, "cannot list the ACLs", |it| {
            vec![(it.error_code, &it.error_message)]
        })?;
        let acls = answer.resources.iter().flat_map(|resource| {
            resource.acls.iter().map(|it| Acl {
                principal: it.principal.to_string(),
                resource_type: resource.resource_type,
                resource_name: resource.resource_name.to_string(),
                pattern: resource.pattern_type,
                operation: it.operation,
                permission: it.permission_type,
                host: it.host.to_string(),
            })
        });
        let mut acls = Vec::from_iter(acls);
        acls.sort();
        Ok(acls)
    }

    pub fn create_acls(&mut self, acls: &[Acl]) -> Result<()> {
        let creations = acls.iter().map(|acl| {
            AclCreation::default()
                .with_principal(text(&acl.principal))
                .with_resource_type(acl.resource_type)
                .with_resource_name(text(&acl.resource_name))
                .with_resource_pattern_type(acl.pattern)
                .with_operation(acl.operation)
                .with_permission_type(acl.permission)
                .with_host(text(&acl.host))
        });
        let request = CreateAclsRequest::default().with_creations(creations.collect());
        let answer = self.ask_any(&request, "cannot create an ACL", |answer| {
            answer
                .results
                .iter()
                .map(|it| (it.error_code, &it.error_message))
                .collect()
        });
        answer.map(drop)
    }

    /// Exactly these.
    pub fn delete_acls(&mut self, acls: &[Acl]) -> Result<()> {
        let filters = acls.iter().map(|acl| {
            DeleteAclsFilter::default()
                .with_principal_filter(Some(text(&acl.principal)))
                .with_resource_type_filter(acl.resource_type)
                .with_resource_name_filter(Some(text(&acl.resource_name)))
                .with_pattern_type_filter(acl.pattern)
                .with_operation(acl.operation)
                .with_permission_type(acl.permission)
                .with_host_filter(Some(text(&acl.host)))
        });
        let request = DeleteAclsRequest::default().with_filters(filters.collect());
        let answer = self.ask_any(&request, "cannot delete an ACL", |answer| {
            let filters = answer.filter_results.iter();
            let matches = filters.clone().flat_map(|it| &it.matching_acls);
            let matches = matches.map(|it| (it.error_code, &it.error_message));
            filters
                .map(|it| (it.error_code, &it.error_message))
                .chain(matches)
                .collect()
        });
        answer.map(drop)
    }

    pub fn quotas(&mut self) -> Result<BTreeMap<QuotaEntity, BTreeMap<String, f64>>> {
        let request = DescribeClientQuotasRequest::default();
        let answer = self.ask_any(&request, "cannot list the quotas", |it| {
            vec![(it.error_code, &it.error_message)]
        })?;
        let quotas = answer.entries.iter().flatten().map(|entry| {
            let entity = entry.entity.iter().map(|it| {
                (
                    it.entity_type.to_string(),
                    it.entity_name.as_deref().map(str::to_owned),
                )
            });
            let values = entry.values.iter().map(|it| (it.key.to_string(), it.value));
            (entity.collect(), values.collect())
        });
        Ok(quotas.collect())
    }

    /// `None` removes a limit.
    pub fn alter_quota(
        &mut self,
        entity: &QuotaEntity,
        limits: &[(&str, Option<f64>)],
    ) -> Result<()> {
        let entity = entity.iter().map(|(kind, name)| {
            EntityData::default()
                .with_entity_type(text(kind))
                .with_entity_name(name.as_deref().map(text))
        });
        let operations = limits.iter().map(|(key, value)| {
            OpData::default()
                .with_key(text(key))
                .with_value(value.unwrap_or(0.0))
                .with_remove(value.is_none())
        });
        let entry = EntryData::default()
            .with_entity(entity.collect())
            .with_ops(operations.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let answer = self.ask_any(&request, "cannot change the quota", |answer| {
            answer
                .entries
                .iter()
                .map(|it| (it.error_code, &it.error_message))
                .collect()
        });
        answer.map(drop)
    }

    /// Sends an admin request until none of the `statuses` in its answer is an error worth retrying.
    pub(super) fn ask_any<R: Request>(
        &mut self,
        request: &R,
        subject: &str,
        statuses: impl Fn(&R::Response) -> Vec<(i16, &Option<StrBytes>)>,
    ) -> Result<R::Response> {
        self.retry(|client| {
            let answer = client.call_any(request)?;
            for (code, message) in statuses(&answer) {
                if code == crate::model::ErrorCode::NotController.code() {
                    client.prefer_controller()?;
                }
                check(code, message.as_deref(), || subject.to_owned())?;
            }
            Ok(answer)
        })
    }
}
