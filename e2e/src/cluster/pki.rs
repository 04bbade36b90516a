//! The cluster's keys and certificates.

use std::net::Ipv4Addr;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

use super::Credential;
use crate::sandbox::Sandbox;

/// The kubelet's curve. The library's default takes the API server ten times as long to verify.
pub(crate) fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub(crate) fn subject(organization: &str, common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, organization);
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

/// Writes the control plane's files. Returns the CA's certificate and the administrator's credential.
pub(super) fn generate(sandbox: &Sandbox, address: Ipv4Addr) -> Result<(String, Credential)> {
    let mut params = subject("lab", "kubernetes", vec![])?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    let ca = CertifiedIssuer::self_signed(params, new_key()?)?;
    sandbox.write("ca.crt", ca.pem())?;
    sandbox.write("ca.key", ca.key().serialize_pem())?;

    let issue = |name: &str, mut params: CertificateParams, usage| -> Result<Credential> {
        params.extended_key_usages = vec![usage];
        let pair = new_key()?;
        let (certificate, key) = (params.signed_by(&pair, &ca)?.pem(), pair.serialize_pem());
        sandbox.write(&format!("{name}.crt"), &certificate)?;
        sandbox.write(&format!("{name}.key"), &key)?;
        Ok(Credential::Certificate { certificate, key })
    };
    let names = vec![address.to_string(), "localhost".into()];
    issue("server", subject("lab", "kube-apiserver", names)?, ExtendedKeyUsagePurpose::ServerAuth)?;
    let admin = issue("admin", subject("system:masters", "admin", vec![])?, ExtendedKeyUsagePurpose::ClientAuth)?;

    let token_signer = new_key()?;
    sandbox.write("sa.key", token_signer.serialize_pem())?;
    sandbox.write("sa.pub", token_signer.public_key_pem())?;
    Ok((ca.pem(), admin))
}
