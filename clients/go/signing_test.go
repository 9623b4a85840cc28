package ctxcert

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/sha256"
	"encoding/json"
	"math/big"
	"os"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	pb "ctxcert.invalid/client/ctxcertpb"
)

// The vector is signed with ECDSA, which DSSE leaves to its users. All else is the path that a record takes.
func TestTheSpecificationsVector(t *testing.T) {
	var vector struct {
		Encoding string
		X, Y     *big.Int
		Envelope json.RawMessage
	}
	data, err := os.ReadFile("testdata/dsse_vector.json")
	if err != nil || json.Unmarshal(data, &vector) != nil {
		t.Fatal("cannot read the vector", err)
	}
	envelope := &pb.Envelope{}
	if err := protojson.Unmarshal(vector.Envelope, envelope); err != nil {
		t.Fatal(err)
	}
	verify := func(message, signature []byte) bool {
		key, sum := &ecdsa.PublicKey{Curve: elliptic.P256(), X: vector.X, Y: vector.Y}, sha256.Sum256(message)
		return ecdsa.Verify(key, sum[:], new(big.Int).SetBytes(signature[:32]), new(big.Int).SetBytes(signature[32:]))
	}

	if got := string(signedBytes(envelope)); got != vector.Encoding {
		t.Errorf("the encoding is %q", got)
	}
	if !isSigned(envelope, verify) {
		t.Error("the vector is refused")
	}
	if envelope.Payload[0]++; isSigned(envelope, verify) {
		t.Error("a changed vector is accepted")
	}
}
