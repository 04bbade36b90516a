//! The files that stay out of the userdata, because they hold passwords or do not fit. A node gets them with its first
//! certificate.
//! `node/certificate.sh` decrypts and writes them.

use aws_lc_rs::{
    agreement::{ECDH_P256, PrivateKey, UnparsedPublicKey, agree},
    cipher::{AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey},
    encoding::AsDer,
    error::Unspecified,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

use super::{MAX_BYTES, document::gzip, files::File, largest_parts};
use crate::api::{config_var::Sensitive, problem::Problem};

/// A line for each file, with its mode, its path and its content in base64. The lines are gzipped, and then in base64 too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Withheld(pub Sensitive);

impl Withheld {
    /// `None` if there are no files. The size is limited, because a launch record holds them once for each launch.
    pub(super) fn pack(files: &[File]) -> Result<Option<Self>, Problem> {
        let lines: String =
            files.iter().map(|it| format!("{:o} {} {}\n", it.mode, it.path, STANDARD.encode(&it.content))).collect();
        let packed = gzip(&lines);
        if packed.len() > MAX_BYTES {
            let largest = largest_parts(files.iter().map(|file| (file.origin, file.content.as_str())));
            let size = packed.len();
            let message = format!(
                "the node's files have {size} bytes besides the userdata, over the limit of {MAX_BYTES}. {largest}"
            );
            return Err(Problem::new("operatingSystemSpec", message));
        }
        Ok((!files.is_empty()).then(|| Self(Sensitive::new(STANDARD.encode(packed)))))
    }

    /// Encrypts the files to a node's public P-256 key, with `random` as a private key for this one use. Returns its
    /// public key and the ciphertext, in base64 and with a space between them.
    ///
    /// The cipher is AES-CTR because `openssl enc` has no authenticated one. The text needs none: it reaches the node
    /// over TLS, in a field that only an approver may write.
    pub fn encrypt(&self, node_key: &[u8], random: &[u8; 32]) -> Result<String, Unspecified> {
        let own_key = PrivateKey::from_private_key(&ECDH_P256, random)?;
        let node_key = UnparsedPublicKey::new(&ECDH_P256, node_key);
        let secret = agree(&own_key, node_key, Unspecified, |shared| Ok(Sha512::digest(shared)))?;
        let cipher = EncryptingKey::ctr(UnboundCipherKey::new(&AES_256, &secret[..32])?)?;
        let mut text = STANDARD.decode(self.0.expose()).map_err(|_| Unspecified)?;
        cipher.less_safe_encrypt(&mut text, EncryptionContext::Iv128(secret[32..48].try_into()?))?;
        let public_key = own_key.compute_public_key()?.as_der()?;
        Ok(format!("{} {}", STANDARD.encode(public_key.as_ref()), STANDARD.encode(text)))
    }
}
