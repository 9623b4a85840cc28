package ctxcert

// The answers themselves are tested from Python, in tests/serving, where both clients meet the same servers.

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pb "ctxcert.invalid/client/ctxcertpb"
)

func TestTheCallersDeadlineEndsACallThatGetsNoAnswer(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	silent, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	client, _ := New(Config{Socket: socket, Timeout: time.Hour})
	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()

	advice := client.Context(ctx, Question{ModelDigest: "00", Backend: "modeld"})

	if advice.Tokens != 0 || advice.State != Unavailable || !strings.Contains(advice.Reason, "DeadlineExceeded") {
		t.Errorf("got %+v", advice)
	}
}

func TestAQuestionMustNameItsBackend(t *testing.T) {
	client, _ := New(Config{Socket: filepath.Join(t.TempDir(), "s")})

	if advice := client.Context(context.Background(), Question{ModelDigest: "00"}); !strings.Contains(advice.Reason, "Backend") {
		t.Errorf("got %+v", advice)
	}
}

func TestTheAggregatorIsNeverTrustedForItsOwnKeys(t *testing.T) {
	if _, err := New(Config{Identity: "login", Node: "a"}); err == nil {
		t.Error("a Config without Keys is accepted")
	}
}

func TestFactsMatchByTheirText(t *testing.T) {
	record := &pb.Record{Cell: &pb.Cell{Facts: map[string]*pb.Fact{
		"memory_bytes": {Value: &pb.Fact_Number{Number: 25769803776}},
		"kv_precision": {Value: &pb.Fact_Text{Text: "f16"}},
	}}}
	query := &pb.Query{Facts: map[string]string{"memory_bytes": "25769803776", "kv_precision": "q4_0", "offload": ""}}

	if got := strings.Join(unmet(record, query), " "); got != "kv_precision offload" {
		t.Errorf("got %q", got)
	}
}
