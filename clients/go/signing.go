package ctxcert

import (
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"os"

	"google.golang.org/protobuf/proto"

	pb "ctxcert.invalid/client/ctxcertpb"
)

const (
	recordType    = "application/vnd.ctxcert.record.v1+protobuf"
	statementType = "application/vnd.ctxcert.statement.v1+protobuf"
	keyType       = "application/vnd.ctxcert.signing-key.v1+ed25519"
)

// A keyring holds the trusted keys by id.
type keyring map[string]ed25519.PublicKey

func keyID(key []byte) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:8])
}

func loadKeys(path string) (keyring, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	keys := keyring{}
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		parsed, _ := x509.ParsePKIXPublicKey(block.Bytes)
		key, ok := parsed.(ed25519.PublicKey)
		if !ok {
			return nil, fmt.Errorf("%s holds a key that is damaged, or is not Ed25519", path)
		}
		keys[keyID(key)] = key
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no public key; `ctxcert certs keys` prints them", path)
	}
	return keys, nil
}

// signedBytes is DSSE's pre-authentication encoding.
func signedBytes(envelope *pb.Envelope) []byte {
	kind, payload := envelope.GetPayloadType(), envelope.GetPayload()
	return fmt.Appendf(nil, "DSSEv1 %d %s %d %s", len(kind), kind, len(payload), payload)
}

func isSigned(envelope *pb.Envelope, verify func(message, signature []byte) bool) bool {
	message := signedBytes(envelope)
	for _, signature := range envelope.GetSignatures() {
		if verify(message, signature.Sig) {
			return true
		}
	}
	return false
}

func (keys keyring) verify(message, signature []byte) bool {
	for _, key := range keys {
		if ed25519.Verify(key, message, signature) {
			return true
		}
	}
	return false
}

func (keys keyring) open(envelope *pb.Envelope, payloadType string) ([]byte, error) {
	if len(envelope.GetSignatures()) == 0 {
		return nil, errors.New("it is not signed")
	}
	if !isSigned(envelope, keys.verify) {
		for _, signature := range envelope.Signatures {
			if keys[signature.Keyid] != nil {
				return nil, errors.New("its signature does not match, so it was changed after signing")
			}
		}
		return nil, fmt.Errorf("it is signed by an unknown key (%.16q)", envelope.Signatures[0].Keyid)
	}
	if envelope.PayloadType != payloadType {
		return nil, fmt.Errorf("it holds %s, not %s", envelope.PayloadType, payloadType)
	}
	return envelope.Payload, nil
}

func (keys keyring) openRecord(envelope *pb.Envelope) (*pb.Record, error) {
	payload, err := keys.open(envelope, recordType)
	if err != nil {
		return nil, err
	}
	record := &pb.Record{}
	if proto.Unmarshal(payload, record) != nil {
		return nil, errors.New("it does not hold a record")
	}
	return record, nil
}

// withEndorsed passes trust from a key to those that replaced it, and never back.
func (keys keyring) withEndorsed(endorsements []*pb.Envelope) keyring {
	keys = maps.Clone(keys)
	for _, envelope := range endorsements {
		if key, err := keys.open(envelope, keyType); err == nil && len(key) == ed25519.PublicKeySize {
			keys[keyID(key)] = key
		}
	}
	return keys
}
